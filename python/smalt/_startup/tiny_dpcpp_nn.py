"""What `import tiny_dpcpp_nn` finds under `smalt run`. It replaces itself in `sys.modules`."""

from smalt.tcnn import patch

patch()
