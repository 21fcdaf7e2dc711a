//! Argo's language: YAML, spec, tags, expressions, validation and the compiled plan.
