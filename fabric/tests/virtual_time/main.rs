//! The switch frame by frame, scenario files, and whole fabrics in the simulator.

mod fabrics;
mod files;
mod mrc;
mod profiles;
mod switch;
