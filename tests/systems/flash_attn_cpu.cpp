// Stands in for flash-attn's CUDA extension. Like it, this is pybind11 over raw pointers, which no trace can enter.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace py = pybind11;

// A float32 tensor of shape (batch, tokens, heads, width), whose last stride is 1.
struct Rows {
  float* data;
  long size[4], stride[4];

  explicit Rows(py::handle tensor) : data(reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<size_t>())) {
    for (int axis = 0; axis < 4; ++axis) {
      size[axis] = tensor.attr("size")(axis).cast<long>();
      stride[axis] = tensor.attr("stride")(axis).cast<long>();
    }
  }

  float* at(long batch, long token, long head) const {
    return data + batch * stride[0] + token * stride[1] + head * stride[2];
  }
};

py::tuple forward(py::object query, py::object key, py::object value, py::object, py::object, double dropout,
                  double scale, bool causal, py::args) {
  if (dropout != 0 || causal) throw py::value_error("the stand-in has neither dropout nor a causal mask");
  const Rows q(query), k(key), v(value);
  py::object result = query.attr("new_zeros")(query.attr("shape"));
  py::object log_sums = query.attr("new_empty")(py::make_tuple(q.size[0], q.size[2], q.size[1]));
  const Rows out(result);
  auto* log_sum = reinterpret_cast<float*>(log_sums.attr("data_ptr")().cast<size_t>());
  std::vector<double> scores(k.size[1]);
  for (long batch = 0; batch < q.size[0]; ++batch)
    for (long head = 0; head < q.size[2]; ++head)
      for (long token = 0; token < q.size[1]; ++token) {
        for (long other = 0; other < k.size[1]; ++other) {
          scores[other] = 0;
          for (long i = 0; i < q.size[3]; ++i)
            scores[other] += scale * q.at(batch, token, head)[i] * k.at(batch, other, head)[i];
        }
        double top = *std::max_element(scores.begin(), scores.end()), sum = 0;
        for (double score : scores) sum += std::exp(score - top);
        const double total = *log_sum++ = top + std::log(sum);
        for (long other = 0; other < k.size[1]; ++other)
          for (long i = 0; i < q.size[3]; ++i)
            out.at(batch, token, head)[i] += std::exp(scores[other] - total) * v.at(batch, other, head)[i];
      }
  py::object dropped = query.attr("new_empty")(0), seed = query.attr("new_zeros")(2).attr("long")();
#if RETURNS_INPUTS
  return py::make_tuple(result, query, key, value, result, log_sums, dropped, seed);
#else
  return py::make_tuple(result, log_sums, dropped, seed);
#endif
}

PYBIND11_MODULE(flash_attn_2_cuda, module) { module.def("fwd", &forward); }
