"""expert_mlp: the public function, one device's experts, and the exchange between devices."""
