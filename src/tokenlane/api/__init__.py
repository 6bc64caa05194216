"""The protocols. Each reads bodies into a `GenerationRequest`, and writes a reply's events.

None holds a rule about models: those are in `ServedModel.plan`.
"""
