"""The serving loop: schedule a step, run the model on it, and pick each sequence's next token greedily."""

import itertools
from collections.abc import Collection

import torch
from torch import Tensor

from examples.model import Batch, Model
from examples.scheduler import Chunk, Scheduler, Sequence, pages_for


class Engine:
    def __init__(
        self,
        model: Model,
        *,
        max_len: int,  # of a sequence: its prompt and its output
        max_batch: int = 32,  # sequences in a step
        step_tokens: int = 512,  # tokens in a step; a longer prompt is prefilled in chunks
        page_size: int = 16,
        blocks: int | None = None,  # by default, enough for a full batch of the longest sequences
        kv_dtype: torch.dtype | None = None,  # by default, the model's
        stop_ids: Collection[int] = (),
        repetition_penalty: float = 1.0,
    ) -> None:
        sizes = {"max_len": max_len, "max_batch": max_batch, "step_tokens": step_tokens, "page_size": page_size}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        if max_len > model.max_positions:
            raise ValueError(f"a prompt and its output may take {max_len} tokens; the model has {model.max_positions}")
        self.model, self.max_len, self.page_size = model, max_len, page_size
        self.stop_ids, self.repetition_penalty = stop_ids, repetition_penalty
        self.table_width = pages_for(max_len, page_size)
        blocks = max_batch * self.table_width if blocks is None else blocks
        if blocks < self.table_width:
            raise ValueError(f"blocks must be at least {self.table_width}, to hold max_len tokens, got {blocks}")
        self.scheduler = Scheduler(blocks, page_size, max_batch, step_tokens)
        self.cache = model.new_cache(blocks, page_size, kv_dtype)

        self.graphs: dict[int, DecodeGraph] = {}  # by batch size
        if model.device.type == "cuda":
            # Padding stores nothing, so this prefill only compiles the kernels, which no request then waits for.
            model(self._pack([], rows=1)._replace(cu_seqlens_q=self._tensor([0, 1])), self.cache)
            stream = torch.cuda.Stream(model.device)
            for rows in sorted({max_batch, *(1 << i for i in range(max_batch.bit_length()))}):
                self.graphs[rows] = DecodeGraph(model, self._pack([], rows), self.cache, stream)

    def add(self, prompt_ids: list[int], max_new_tokens: int) -> Sequence:
        """Queues a request, before or between steps."""
        vocabulary, room = len(self.model.embedding), self.max_len - len(prompt_ids)
        if not prompt_ids or min(prompt_ids) < 0 or max(prompt_ids) >= vocabulary:
            raise ValueError(f"a prompt must have at least one token, and ids in 0..{vocabulary - 1}")
        if not 1 <= max_new_tokens <= room:
            raise ValueError(f"max_new_tokens must be from 1 to the {room} that max_len leaves, got {max_new_tokens}")
        sequence = Sequence(list(prompt_ids), len(prompt_ids), len(prompt_ids) + max_new_tokens)
        self.scheduler.waiting.append(sequence)
        return sequence

    @torch.inference_mode()
    def step(self) -> list[Chunk]:
        """Runs the model once. Returns what it computed, which is nothing once every request has finished."""
        chunks = self.scheduler.schedule()
        if not chunks:
            return chunks
        logits = self._forward(chunks)
        if self.repetition_penalty != 1.0:
            logits = self._penalise(logits.float(), [chunk.sequence.token_ids for chunk in chunks])
        for (sequence, _, stop), token in zip(chunks, logits.argmax(1).tolist(), strict=True):
            if stop == len(sequence.token_ids):  # otherwise its prompt goes on
                sequence.token_ids.append(token)
                if token in self.stop_ids or len(sequence.token_ids) == sequence.max_len:
                    self.scheduler.finish(sequence)
        return chunks

    def drain(self) -> None:
        while self.step():
            pass

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[Sequence]:
        sequences = [self.add(prompt, max_new_tokens) for prompt in prompts]
        self.drain()
        return sequences

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        counts = [stop - start for _, start, stop in chunks]
        if max(counts) > 1:
            cu_seqlens_q = self._tensor([0, *itertools.accumulate(counts)])
            return self.model(self._pack(chunks)._replace(cu_seqlens_q=cu_seqlens_q), self.cache)
        if not self.graphs:
            return self.model(self._pack(chunks), self.cache)
        rows = min(size for size in self.graphs if size >= len(chunks))
        return self.graphs[rows].replay(self._pack(chunks, rows))[: len(chunks)]

    def _pack(self, chunks: list[Chunk], rows: int = 0) -> Batch:
        """Pads to `rows` sequences with ones that attend to nothing (length 0) and store nothing (slot -1)."""
        size, padding = self.page_size, max(rows - len(chunks), 0)
        tokens = [(sequence, i) for sequence, start, stop in chunks for i in range(start, stop)]
        table = [chunk.sequence.blocks for chunk in chunks] + [[]] * padding
        return Batch(
            token_ids=self._tensor([sequence.token_ids[i] for sequence, i in tokens] + [0] * padding),
            positions=self._tensor([i for _, i in tokens] + [0] * padding),
            slot_mapping=self._tensor([s.blocks[i // size] * size + i % size for s, i in tokens] + [-1] * padding),
            block_table=self._tensor([row + [-1] * (self.table_width - len(row)) for row in table]),
            context_lens=self._tensor([chunk.stop for chunk in chunks] + [0] * padding),
        )

    def _penalise(self, logits: Tensor, histories: list[list[int]]) -> Tensor:
        """Makes every token that a sequence already holds less likely, as transformers does."""
        longest = max(map(len, histories))
        seen = self._tensor([ids + ids[:1] * (longest - len(ids)) for ids in histories]).long()
        old, penalty = logits.gather(1, seen), self.repetition_penalty
        return logits.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


class DecodeGraph:
    """A decode step of one batch size as a CUDA graph. Its kernels read the lengths and tables anew at each replay."""

    def __init__(self, model: Model, padding: Batch, cache: Tensor, stream: torch.cuda.Stream) -> None:
        self.inputs, self.graph = padding, torch.cuda.CUDAGraph()
        torch.cuda.synchronize(model.device)
        with torch.cuda.stream(stream):
            model(padding, cache)  # a first call may compile or set up a library, which a capture does not allow
            with torch.cuda.graph(self.graph, stream=stream):
                self.logits = model(padding, cache)
        self.graph.replay()  # PyTorch's cudaMallocAsync backend cannot free the output of a graph that never ran

    def replay(self, batch: Batch) -> Tensor:
        for captured, new in zip(self.inputs, batch, strict=True):
            if captured is not None and new is not None:
                captured.copy_(new)
        self.graph.replay()
        return self.logits
