"""One public function for each command: compute, store, report. `earmark` exports them."""
