"""torchcrew doctor and torchcrew test: ranks gather plain facts, and pure functions judge them."""
