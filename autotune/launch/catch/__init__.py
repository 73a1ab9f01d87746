"""Starts a command such as `bash finetune.sh` once, and stops it at the launch that it comes to."""
