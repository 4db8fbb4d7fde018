"""A logits processor that makes a real engine slow, or kills it on the row that asks for that."""

import os
import time

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from omni_batch.omni import additional_information


class Saboteur(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        if additional_information(params).get("poison"):
            os.abort()

    def apply(self, logits):
        time.sleep(float(os.environ.get("STEP_DELAY_S", 0)))
        return logits
