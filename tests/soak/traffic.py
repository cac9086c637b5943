"""Seeded requests of every kind that the server takes."""

from typing import NamedTuple

BASE = "base"
ADAPTERS = ["one", "two", "three", "four"]
COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
SENTENCE = "the a river stone light carries under over seven quiet bridge when north and of keeps small ship rain"
WORDS = SENTENCE.split()
SHARED_DOCUMENTS = 12


class Ask(NamedTuple):
    kind: str
    route: str
    body: dict


class Traffic:
    def __init__(self, random, tokens_per_word):
        self._random, self._tokens_per_word = random, tokens_per_word
        self._documents = [self._document() for _ in range(SHARED_DOCUMENTS)]

    def next(self):
        kinds = {
            self.shared: 8,
            self.fresh: 2,
            self.chat: 3,
            self.repetitive: 2,
            self.constrained: 2,
            self.embedding: 1,
        }
        (kind,) = self._random.choices(list(kinds), kinds.values())
        return kind()

    def shared(self):
        model, document = self._pick()
        return self._completion("shared", model, f"{document} {self._text(20)}", **self._sampling())

    def fresh(self):
        """Once seen, the document is shared in place of an old one."""
        self._documents[self._random.randrange(SHARED_DOCUMENTS)] = model, document = self._document()
        return self._completion("fresh", model, document, **self._sampling())

    def long(self):
        return self._completion("long", BASE, self._text(1100), temperature=0, max_tokens=4)

    def chat(self):
        model, document = self._pick()
        messages = [{"role": "system", "content": document}]
        for turn in range(self._random.choice([1, 3, 5])):
            messages.append({"role": "assistant" if turn % 2 else "user", "content": self._text(12)})
        body = {"model": model, "messages": messages, "logprobs": True, "top_logprobs": self._random.randrange(3)}
        return Ask("chat", CHAT, body | self._delivery() | self._sampling())

    def repetitive(self):
        """With so few tokens to choose from, even a model of random weights repeats itself."""
        allowed = self._random.sample(range(40, 250), 2)
        options = {"temperature": 0, "max_tokens": 96, "allowed_token_ids": allowed}
        return self._completion("repetitive", BASE, f"{self._text(15)} " * 3, **options)

    def constrained(self):
        """No two constraints are alike, so that a cache of them has to evict."""
        word, most = self._random.choice(WORDS), self._random.randrange(10**6)
        properties = {word: {"type": "integer", "minimum": 0, "maximum": most}, "sure": {"type": "boolean"}}
        schema = {"type": "object", "properties": properties, "required": [word], "additionalProperties": False}
        choices = [{"json": schema}, {"regex": f"{word}-[a-f]{{3,9}}-{most}"}, {"choice": [word, str(most)]}]
        options = {"temperature": 1, "seed": most, "max_tokens": 48, "structured_outputs": self._random.choice(choices)}
        return self._completion("constrained", *self._pick(), **options)

    def embedding(self):
        model, document = self._pick()
        pooling = self._random.choice(["LAST", "MEAN"])
        body = {"model": model, "input": [document, self._text(30)], "pooling_type": pooling}
        return Ask("embedding", EMBEDDINGS, body)

    def _completion(self, kind, model, prompt, **options):
        body = {"model": model, "prompt": prompt, "logprobs": self._random.randrange(3)}
        return Ask(kind, COMPLETIONS, body | {"return_tokens_as_token_ids": True} | self._delivery() | options)

    def _delivery(self):
        return {"return_token_ids": True, "stream": self._random.random() < 0.5}

    def _sampling(self):
        random = self._random
        options = {"max_tokens": random.choice([1, 8, 24, 64, 160]), "ignore_eos": random.random() < 0.7}
        if random.random() < 0.4:
            return options | {"temperature": 0}
        extra = random.choice([{}, {"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.05}, {"frequency_penalty": 0.5}])
        return options | extra | {"temperature": 0.8, "seed": random.getrandbits(32), "n": random.choice([1, 1, 1, 3])}

    def _pick(self):
        """Now and then under another model, whose KV must not be mixed up with the usual one's."""
        model, document = self._random.choice(self._documents)
        return self._model() if self._random.random() < 0.1 else model, document

    def _document(self):
        return self._model(), self._text(self._random.randrange(280, 850))

    def _model(self):
        return self._random.choice([BASE, BASE, *ADAPTERS])

    def _text(self, tokens):
        return " ".join(self._random.choices(WORDS, k=round(tokens / self._tokens_per_word)))
