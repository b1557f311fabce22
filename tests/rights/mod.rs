//! Nobody gains a right through pgmi, and nobody else breaks because it is there.

mod grants;
mod others;
mod own_code;
