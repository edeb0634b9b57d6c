"""Other libraries' models, read as ours. Only JSON, vocabularies and safetensors are opened."""
