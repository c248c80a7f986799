// cppimport
//
// The build of the op library. This file is a Mako template, which popsparse_py.ipu renders.
// Neither torch's flags nor Python's symbols come in: PopART uses the compiler's default string
// ABI, and plain Poplar programs link the library too.

// clang-format off
/*
<%
cfg["sources"] = sources
cfg["extra_compile_args"] = ["-std=c++17", "-O1", "-g0", "-DONNX_NAMESPACE=onnx"]
# As in libpopart. Under C++17 its headers would otherwise choose the standard library's types.
cfg["extra_compile_args"] += [
    "-Doptional_CONFIG_SELECT_OPTIONAL=optional_OPTIONAL_NONSTD",
    "-Dany_CONFIG_SELECT_ANY=any_ANY_NONSTD",
]
cfg["extra_link_args"] = ["-Wl,--no-undefined"]
cfg["libraries"] = ["popart", "poplin", "popops", "poputil", "poplar"]
%>
*/
// clang-format on

namespace popsparse_py::detail {
extern const char *const kSourceHash = "${source_hash}";
} // namespace popsparse_py::detail
