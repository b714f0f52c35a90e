from .model.modeling_xpos import *  # noqa: F403 (a path that programs and pickles name)
