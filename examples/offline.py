"""Blocking calls on lists, as in a script for vLLM: python examples/offline.py"""

from asyncllm import LLM, SamplingParams

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(temperature=0, max_tokens=12)

for output in llm.generate(["The capital of France is", "Water boils at"], params):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

(answer,) = llm.chat([{"role": "user", "content": "What is the capital of Italy?"}], params)
print(answer.outputs[0].message["content"])

query, documents = "Where is the Louvre?", ["Bread is made of flour.", "The Louvre is a museum in Paris."]

embedder = LLM(model="sentence-transformers/all-MiniLM-L6-v2", runner="pooling")
print(len(embedder.embed(documents)[0].outputs.embedding), "dimensions")

reranker = LLM(model="cross-encoder/ms-marco-MiniLM-L6-v2", runner="pooling")
scores = [output.outputs.score for output in reranker.score(query, documents)]
print("Best:", documents[scores.index(max(scores))])
