package PVE::CLI::pvesm;

# Lets a launcher preload pvesm as on a real node. Each command is handed to the node's stand-in.

use strict;
use warnings;

use Cwd qw(abs_path);

my $program = abs_path(__FILE__) =~ s{/share/perl5/PVE/CLI/pvesm[.]pm\z}{/sbin/pvesm}r;

sub run_cli_handler {
    local $ENV{DROVER_SANDBOX_PRELOADED} = 1;
    exec {$program} $program, @ARGV or die "cannot run $program: $!\n";
}

1;
