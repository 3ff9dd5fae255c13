"""What `import tinycudann` finds under `smalt run`. It replaces itself in `sys.modules`."""

from smalt.tcnn import patch

patch()
