"""What trains: the networks, their objectives, the training loop, and the pretrain and finetune stages."""
