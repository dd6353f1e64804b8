"""The lookup drafter for JSON replies."""
