"""Runs any function in a forked worker, where torch and DeepSpeed are already imported."""

import pkgutil

from autotune.worker.call import Call

# The `workers` fixture has this folder on its import path.
ANY_FUNCTION = Call("any_function", __name__, list, object)


@ANY_FUNCTION.answered_by
def call_by_name(request):
    function, *arguments = request
    return pkgutil.resolve_name(function)(*arguments)


def in_worker(workers, function, *arguments, **options):
    return workers.start(ANY_FUNCTION, [function, *arguments], **options).answer()
