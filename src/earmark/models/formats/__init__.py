"""One module for each model format. `earmark.models.loading.MODEL_FORMATS` registers them."""
