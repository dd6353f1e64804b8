"""Extracts payments from a few texts, and prints each value with its confidence and its place in the text."""

from pydantic import BaseModel

from surefoot import LLM, Quote

TEXTS = [
    "Maria Lopez paid 42.50 euros for two lamps at our shop in Valencia.",
    "Thanks for the invoice. Kenji Sato has sent the 1200 dollars today, from Osaka.",
    "In Lagos on Monday, a fee of 75 dollars was paid by Amara Okafor.",
]


class Payment(BaseModel):
    payer: Quote
    amount: Quote
    city: Quote


with LLM("HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
    for text, result in zip(TEXTS, llm.extract(TEXTS, Payment, in_order=True), strict=True):
        if result.error is not None:
            raise result.error
        print(f"\n{text}")
        for name, value in result.value:
            field = result.fields[f"/{name}"]
            print(f"  {name:<7} {value!r:<16} confidence {field.confidence:.2f}  span {field.span}")
