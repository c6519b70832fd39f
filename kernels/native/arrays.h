// The arrays that cross from Python, and the checks made on them before a kernel touches memory.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace endoshot {

namespace nb = nanobind;

// A contiguous CPU array. nanobind checks its type, its rank and every extent that is not -1.
template <typename Element, nb::ssize_t... Extents>
using Array = nb::ndarray<Element, nb::shape<Extents...>, nb::c_contig, nb::device::cpu>;

// Names an array argument. Left to convert, nanobind would hand a kernel a copy to write its results into.
constexpr auto array_arg(const char* name) { return nb::arg(name).noconvert(); }

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Raises ValueError in Python.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <typename AnyArray, typename... Extents>
bool has_shape(const AnyArray& array, Extents... extents) {
  size_t axis = 0;
  return ((array.shape(axis++) == static_cast<size_t>(extents)) && ...);
}

}  // namespace endoshot
