"""The forward pass as data: a list of named operations, which a back end executes."""

from qdiff.graph.attention import Attention as Attention
from qdiff.graph.nodes import Graph as Graph
from qdiff.graph.nodes import Input as Input
from qdiff.graph.nodes import Last as Last
from qdiff.graph.nodes import Node as Node
from qdiff.graph.operation import PAGE as PAGE
from qdiff.graph.operation import Case as Case
from qdiff.graph.operation import KeysAndValues as KeysAndValues
from qdiff.graph.operation import Op as Op
from qdiff.graph.operation import Recurrent as Recurrent
from qdiff.graph.pointwise import Activation as Activation
from qdiff.graph.pointwise import Add as Add
from qdiff.graph.pointwise import Gate as Gate
from qdiff.graph.pointwise import Pointwise as Pointwise
from qdiff.graph.products import MatMul as MatMul
from qdiff.graph.products import Quantize as Quantize
from qdiff.graph.products import Round as Round
from qdiff.graph.rows import Gather as Gather
from qdiff.graph.rows import Norm as Norm
from qdiff.graph.rows import Pairing as Pairing
from qdiff.graph.rows import Rope as Rope
from qdiff.graph.rows import RowOp as RowOp
