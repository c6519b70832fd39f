// The rows of a scores table as text and back, without Python's lock.
// `starts` holds the cells that come before each row's scores, and ends each row's with a zero byte.
#include <charconv>
#include <string>
#include <string_view>

#include "arrays.h"

namespace endoshot {
namespace {

constexpr int DIGITS = 9;  // all that a float32 has

std::string_view next_start(std::string_view& starts) {
  const size_t end = starts.find('\0');
  require(end != starts.npos, "each row of scores needs a start");
  const std::string_view start = starts.substr(0, end);
  starts.remove_prefix(end + 1);
  return start;
}

bool skip(std::string_view& text, std::string_view expected) {
  if (!text.starts_with(expected)) return false;
  text.remove_prefix(expected.size());
  return true;
}

nb::bytes format_score_rows(const nb::bytes& all_starts, const Array<const double, -1, -1>& scores) {
  std::string_view starts(all_starts.c_str(), all_starts.size());
  std::string text;
  {
    nb::gil_scoped_release unlocked;
    char cell[32] = ",";
    for (size_t row = 0; row < scores.shape(0); ++row) {
      text += next_start(starts);
      for (size_t c = 0; c < scores.shape(1); ++c) {
        const auto written = std::to_chars(cell + 1, std::end(cell), scores(row, c), std::chars_format::general, DIGITS);
        text.append(cell, written.ptr);
      }
      text += '\n';
    }
  }
  return nb::bytes(text.data(), text.size());
}

// False unless the text has exactly these rows.
bool parse_score_rows(const nb::bytes& all_starts, const nb::bytes& rows, const Array<double, -1, -1>& scores) {
  std::string_view starts(all_starts.c_str(), all_starts.size()), text(rows.c_str(), rows.size());
  nb::gil_scoped_release unlocked;
  for (size_t row = 0; row < scores.shape(0); ++row) {
    if (!skip(text, next_start(starts))) return false;
    for (size_t c = 0; c < scores.shape(1); ++c) {
      if (!skip(text, ",")) return false;
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), scores(row, c));
      if (error != std::errc()) return false;
      text.remove_prefix(end - text.data());
    }
    if (!skip(text, "\n")) return false;
  }
  return text.empty();
}

}  // namespace

void bind_score_rows(nb::module_& module) {
  module.def("format_score_rows", &format_score_rows, nb::arg("starts"), array_arg("scores"));
  module.def("parse_score_rows", &parse_score_rows, nb::arg("starts"), nb::arg("rows"), array_arg("scores"));
}

}  // namespace endoshot
