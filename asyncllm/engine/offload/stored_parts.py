"""Which parts of the KV each tier holds. The load, the save and `prefetch` must agree on them."""

from asyncllm.connectors.tiers.tier import Tier
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.parts import Part


class StoredParts:
    def __init__(self, layout: PoolLayout) -> None:
        self._layout = layout
        self.has_draft = bool(layout.draft_groups)  # until the draft model is dropped

    def of(self, tier: Tier) -> list[Part]:
        """A store that keeps no tails takes objects of only one size, so it gets all of a model's layers together."""
        layout = self._layout
        parts = [*layout.parts, *layout.draft_parts] if tier.keeps_tails else [layout.whole, layout.draft_whole]
        return [part for part in parts if part and (self.has_draft or not part.is_draft)]
