from inference_mode import inference  # noqa: F401
