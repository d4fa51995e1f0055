//! The command-line contract.

mod checking;
mod loading;
mod reports;
mod running;
mod saving;
