"""JSON Schemas for Python types, whose instances pydantic accepts.

pydantic's own schemas are written to describe a type. Many admit values that it then rejects, such as any string for a
`Decimal`, or demand more than it does, such as a zone for every `datetime`.
"""
