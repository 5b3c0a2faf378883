mod exchange;
mod manager;
mod message;
mod ports;
