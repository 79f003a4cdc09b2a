mod bed;
mod changes;
mod numbers;
mod placing;
mod properties;
mod refusals;
mod sources;
