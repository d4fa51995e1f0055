//! The command-line contract.

mod broken;
mod checking;
mod loading;
mod reports;
mod running;
mod saving;
