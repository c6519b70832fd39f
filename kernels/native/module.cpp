#include <nanobind/nanobind.h>

namespace endoshot {

void bind_adam(nanobind::module_& module);
void bind_dense(nanobind::module_& module);
void bind_gather(nanobind::module_& module);
void bind_heads(nanobind::module_& module);
void bind_rank_areas(nanobind::module_& module);
void bind_ranking(nanobind::module_& module);
void bind_score_rows(nanobind::module_& module);
void bind_topk(nanobind::module_& module);
void bind_vit(nanobind::module_& module);

}  // namespace endoshot

NB_MODULE(_native, module) {
  using namespace endoshot;
  nanobind::set_leak_warnings(false);  // a lane that is alive at exit is no leak
  bind_adam(module);
  bind_dense(module);
  bind_gather(module);
  bind_heads(module);
  bind_rank_areas(module);
  bind_ranking(module);
  bind_score_rows(module);
  bind_topk(module);
  bind_vit(module);
}
