//! The command-line contract.

mod broken;
mod checking;
mod driver;
mod loading;
mod page;
mod reports;
mod running;
mod saving;
