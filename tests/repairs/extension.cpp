// A pybind11 module that knows nothing of torch: it reads and writes through raw pointers.
#include <pybind11/pybind11.h>

namespace py = pybind11;

static float *data(const py::object &tensor) {
    return reinterpret_cast<float *>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
}

static void scale_into(const py::object &out, const py::object &x, float factor) {
    float *target = data(out), *source = data(x);
    for (long i = 0, count = x.attr("numel")().cast<long>(); i < count; ++i) target[i] = source[i] * factor;
}

PYBIND11_MODULE(native_scaling, module) {
    module.def("scale_into", &scale_into);
    module.def("scaled", [](const py::object &x, float factor) {
        py::object out = x.attr("new_empty")(x.attr("shape"));
        scale_into(out, x, factor);
        return py::make_tuple(out, py::none());
    });
}
