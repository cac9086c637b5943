"""OpenTelemetry traces. Import this only if they are on, since it needs the otel extra."""
