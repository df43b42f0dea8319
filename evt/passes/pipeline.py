"""The passes that every epilogue goes through."""

from evt.ir import Form
from evt.passes.choose_c_and_d import choose_c_and_d
from evt.passes.fold_views import fold_views
from evt.passes.form_fma import form_fma
from evt.passes.form_trees import form_trees, has_trees
from evt.passes.fuse_pointwise import fuse_pointwise, is_fused
from evt.passes.manager import Pass
from evt.passes.propagate import is_promoted, propagate
from evt.passes.select_nodes import is_selected, select_nodes
from evt.passes.simplify import simplify
from evt.passes.split_phases import split_phases

_TENSOR, _ELEMENT, _PHASED = Form
# fmt: off
PASSES = (
    Pass("propagate", propagate, takes=_TENSOR, ensures=(is_promoted,)),
    Pass("fold_views", fold_views, takes=_TENSOR, gives=_ELEMENT, requires=(is_promoted,)),
    Pass("simplify", simplify, takes=_ELEMENT),
    Pass("form_fma", form_fma, takes=_ELEMENT, after=("simplify",)),
    # Users' passes are placed by this name.
    Pass("split_stages", split_phases, takes=_ELEMENT, gives=_PHASED),
    Pass("fuse_pointwise", fuse_pointwise, takes=_PHASED,
         requires=(is_promoted,), ensures=(is_fused,)),
    Pass("select_nodes", select_nodes, takes=_PHASED, after=("fuse_pointwise",),
         ensures=(is_selected,)),
    Pass("choose_c_and_d", choose_c_and_d, takes=_PHASED, after=("select_nodes",),
         requires=(is_selected,)),
    Pass("form_trees", form_trees, takes=_PHASED, after=("choose_c_and_d",),
         requires=(is_fused,), ensures=(has_trees,)),
)
# fmt: on
