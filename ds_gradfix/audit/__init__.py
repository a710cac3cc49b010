"""The live audit: it measures, in the user's own run, that an update is the one that plain PyTorch would make."""

from .record import AuditRecord, Finding

__all__ = ["AuditRecord", "Finding"]
