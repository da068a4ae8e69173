"""What a training script calls. It works under any launcher."""
