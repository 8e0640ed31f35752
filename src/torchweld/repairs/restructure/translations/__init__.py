"""Calls that Dynamo refuses or gets wrong, each said in operators that it can trace."""

from torchweld.repairs.restructure.translations.functions import CustomRules
from torchweld.repairs.restructure.translations.jagged import JaggedAttention
from torchweld.repairs.restructure.translations.legacy import LegacyCalls
from torchweld.repairs.restructure.translations.packed import PackedSequences
from torchweld.repairs.restructure.translations.plain_python import IndexLists, InstanceChecks, NestedRegions
from torchweld.repairs.restructure.translations.sparse import SparseProducts
from torchweld.repairs.restructure.translations.translation import Translation

TRANSLATIONS: tuple[type[Translation], ...] = (
    SparseProducts,
    PackedSequences,
    JaggedAttention,
    CustomRules,
    LegacyCalls,
    NestedRegions,
    InstanceChecks,
    IndexLists,
)
