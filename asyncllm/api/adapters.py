"""The calls that manage an engine's LoRA adapters."""

from asyncllm.api.life_cycle import LifeCycle
from asyncllm.types.inputs import Prompt
from asyncllm.types.lora_request import Adapter, LoRARequest


class AdapterCalls(LifeCycle):
    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter, off the loop; False if it is known already. Its first use does this too."""
        return (await self._find_adapter(lora_request))[1]

    async def remove_lora(self, lora_id: int) -> bool:
        """False if it is not known. Requests that already use it go on."""
        self._core.slots.unpin(lora_id)
        self._core.wake()
        return self._library.adapters.pop(lora_id, None) is not None

    async def list_loras(self) -> set[int]:
        return set(self._core.library.adapters if self._core.library else ())

    async def pin_lora(self, lora_id: int) -> bool:
        """From its next use until it is removed, it keeps its slot. False if it is not known."""
        if adapter := self._library.adapters.get(lora_id):
            self._core.slots.pin(adapter)
            self._core.wake()
        return adapter is not None

    @property
    def loras(self) -> dict[str, LoRARequest]:
        """The known adapters by name, ready to be passed as `lora_request`."""
        return {one.lora_name: one for one in self._library.adapters.values()} if self._core.library else {}

    async def _find_adapter(self, lora_request: LoRARequest) -> tuple[Adapter, bool]:
        await self.check_health()
        self._core.attach()
        adapter, is_new = await self._library.add(lora_request)
        if is_new and self._core.slots.unpin(adapter.lora_int_id):  # the pin moves to the new weights
            await self.pin_lora(adapter.lora_int_id)
        return adapter, is_new

    async def _adapted(self, prompt: Prompt, lora_request: LoRARequest | None) -> Prompt:
        if lora_request is None:
            return prompt
        return prompt._replace(adapter=(await self._find_adapter(lora_request))[0])
