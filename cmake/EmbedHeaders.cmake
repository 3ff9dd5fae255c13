# Run as a script: writes OUTPUT, a source file that holds the text of each of HEADERS.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${header} text)
  file(RELATIVE_PATH path ${ROOT} ${header})
  string(REGEX REPLACE "^(include|src)/(.*)" "\\2" path ${path})
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
string(SHA256 digest "${entries}")
file(WRITE ${OUTPUT} "#include \"smalt/backend/compile_cache.hpp\"
namespace smalt::backend {
std::span<const EmbeddedHeader> embedded_headers() {
  static constexpr EmbeddedHeader kHeaders[] = {
${entries}  };
  return kHeaders;
}
std::string_view embedded_headers_digest() { return \"${digest}\"; }
}
")
