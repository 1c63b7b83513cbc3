"""What a warm call replays: guards, programs and host calls, as one generated function."""
