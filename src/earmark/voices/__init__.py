"""Speaker embeddings (x-vectors), voice selection and voice conversion."""
