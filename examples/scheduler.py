"""Who owns which pages, and which tokens each step computes. No tensors here."""

import hashlib
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then what has been generated
    prompt_len: int
    max_len: int
    blocks: list[int] = field(default_factory=list)  # its row of the block table
    digests: list[bytes] = field(default_factory=list)  # one for each full page so far
    cached: int = 0  # tokens that are in the cache once the scheduled step has run
    reused: int = 0  # how many of them another sequence computed
    finished: bool = False

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.prompt_len :]

    def digest(self, page: int, page_size: int) -> bytes:
        """Names a full page by its tokens and all before them, since its keys and values depend on those too."""
        for i in range(len(self.digests), page + 1):
            before, tokens = self.digests[-1] if i else b"", self.token_ids[i * page_size : (i + 1) * page_size]
            self.digests.append(hashlib.sha256(before + repr(tokens).encode()).digest())
        return self.digests[page]


class Chunk(NamedTuple):
    """Tokens start..stop-1 of a sequence: part of its prompt, or the one token that it decodes."""

    sequence: Sequence
    start: int
    stop: int


class BlockAllocator:
    """Counts each block's users. A freed block keeps its contents, and can be shared, until it is handed out anew."""

    def __init__(self, blocks: int) -> None:
        self.users = [0] * blocks
        self.free = OrderedDict.fromkeys(range(blocks))  # longest unused first
        self.block_by_digest: dict[bytes, int] = {}
        self.digest_by_block: dict[int, bytes] = {}

    def allocate(self, shared: list[int], count: int) -> list[int] | None:
        """The blocks `shared` followed by new ones, `count` in all, or None if too few are free."""
        if sum(block in self.free for block in shared) + count - len(shared) > len(self.free):
            return None
        for block in shared:
            self.free.pop(block, None)
        new = [self.free.popitem(last=False)[0] for _ in range(count - len(shared))]
        for block in new:
            if block in self.digest_by_block:
                del self.block_by_digest[self.digest_by_block.pop(block)]
        for block in shared + new:
            self.users[block] += 1
        return shared + new

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self.block_by_digest:
            self.block_by_digest[digest], self.digest_by_block[block] = block, digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so a prefix outlives the pages that follow it
            self.users[block] -= 1
            if self.users[block] == 0:
                self.free[block] = None


class Scheduler:
    """First come, first served. A sequence starts with all the pages it may need, so none is ever preempted."""

    def __init__(self, blocks: int, page_size: int, max_batch: int, step_tokens: int) -> None:
        self.allocator = BlockAllocator(blocks)
        self.page_size, self.max_batch, self.step_tokens = page_size, max_batch, step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def schedule(self) -> list[Chunk]:
        """A token for each decoding sequence, then as much of the next prompts as fits in `step_tokens`.

        A sequence starts only when every earlier prompt is wholly scheduled, so `running` has the decoding ones first.
        """
        chunks: list[Chunk] = []
        budget = self.step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            start, stop = sequence.cached, min(len(sequence.token_ids), sequence.cached + budget)
            # A layer stores the whole step's tokens before it attends, so even this step's later chunks may share them.
            for page in range(start // self.page_size, stop // self.page_size):
                self.allocator.publish(sequence.blocks[page], sequence.digest(page, self.page_size))
            sequence.cached = stop
            budget -= stop - start
            chunks.append(Chunk(sequence, start, stop))
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self.max_batch:
            return False
        sequence = self.waiting[0]
        shared = []
        for page in range((sequence.prompt_len - 1) // self.page_size):  # the last token always runs, for its logits
            block = self.allocator.block_by_digest.get(sequence.digest(page, self.page_size))
            if block is None:
                break
            shared.append(block)
        blocks = self.allocator.allocate(shared, pages_for(sequence.max_len, self.page_size))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.cached = sequence.reused = len(shared) * self.page_size
        self.running.append(self.waiting.popleft())
        return True

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.running.remove(sequence)
        self.allocator.release(sequence.blocks)


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
