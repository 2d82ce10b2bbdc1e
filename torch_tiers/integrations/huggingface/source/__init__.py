"""What a load starts from: a model's files, config, class and tokenizer, and sample data."""
