//! `devices`.

use std::io::Write;

use anyhow::Result;
use hipwright::target::{CompileOptions, Target};

pub fn list(out: &mut dyn Write) -> Result<()> {
    for target in [Target::Gpu, Target::Cpu, Target::Ref] {
        match target.open(&CompileOptions::default()) {
            Ok(backend) => writeln!(out, "{target}: {}", backend.description())?,
            Err(error) => writeln!(out, "{target}: unavailable: {error}")?,
        }
    }
    Ok(())
}
