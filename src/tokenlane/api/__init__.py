"""The protocols. Each reads bodies into a `GenerationRequest`, and writes a reply's events.

A folder is one protocol, and the files beside them are what they share. No protocol imports
another, and the rules about models are in `ServedModel.plan`.
"""
