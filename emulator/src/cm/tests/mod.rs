mod exchange;
mod interleavings;
mod manager;
mod message;
mod ports;
