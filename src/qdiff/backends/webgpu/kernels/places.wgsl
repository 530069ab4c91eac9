// A step's sequences, as step.py writes them: four words for each token, then its other lists.
var<storage, read> tables: array<u32>;

fn position_of(token: u32) -> u32 { return tables[4u * token]; }
// The pool's page that holds a position of this token's sequence.
fn page_of(token: u32, position: u32) -> u32 { return tables[tables[4u * token + 1u] + position / {{ TILE }}u]; }
// The pool's block of this token's recurrent states.
fn state_of(token: u32) -> u32 { return tables[4u * token + 2u]; }
// The tokens of its sequence in this step, from it on.
fn tokens_left(token: u32) -> u32 { return tables[4u * token + 3u]; }
fn first_token(sequence: u32) -> u32 { return tables[now.firsts_at + sequence]; }
fn wanted_token(row: u32) -> u32 { return tables[now.wanted_at + row]; }
// Neighbouring tokens of one sequence: the first, and how many.
fn run_of(index: u32) -> vec2u { return vec2(tables[now.runs_at + 2u * index], tables[now.runs_at + 2u * index + 1u]); }
