"""The passes that every epilogue goes through."""

from evt.passes.choose_c_and_d import choose_c_and_d
from evt.passes.fold_views import fold_views, is_element_form
from evt.passes.form_fma import form_fma
from evt.passes.form_trees import form_trees, has_trees
from evt.passes.fuse_pointwise import fuse_pointwise, is_fused
from evt.passes.manager import Pass
from evt.passes.propagate import is_promoted, propagate
from evt.passes.select_nodes import is_selected, select_nodes
from evt.passes.simplify import simplify
from evt.passes.split_phases import has_phases, split_phases

_PASSES = (
    Pass("propagate", propagate, ensures=(is_promoted,)),
    Pass(
        "fold_views",
        fold_views,
        after=("propagate",),
        requires=(is_promoted,),
        ensures=(is_element_form,),
    ),
    Pass("simplify", simplify, after=("fold_views",)),
    Pass("form_fma", form_fma, after=("simplify",)),
    Pass("split_stages", split_phases, after=("form_fma",), ensures=(has_phases,)),
    Pass(
        "fuse_pointwise",
        fuse_pointwise,
        after=("split_stages",),
        requires=(is_promoted, has_phases),
        ensures=(is_fused,),
    ),
    Pass("select_nodes", select_nodes, after=("fuse_pointwise",), ensures=(is_selected,)),
    Pass("choose_c_and_d", choose_c_and_d, after=("select_nodes",), requires=(is_selected,)),
    Pass(
        "form_trees",
        form_trees,
        after=("choose_c_and_d",),
        requires=(is_fused,),
        ensures=(has_trees,),
    ),
)


def default_passes() -> tuple[Pass, ...]:
    return _PASSES
