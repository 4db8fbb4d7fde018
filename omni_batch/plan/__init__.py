"""The plan: what a job's first run pins for all later runs and shards."""

from omni_batch.plan.identity import result_identity
from omni_batch.plan.make import make_plan
from omni_batch.plan.models import adapter_folder
from omni_batch.plan.plan import Plan

__all__ = ["Plan", "adapter_folder", "make_plan", "result_identity"]
