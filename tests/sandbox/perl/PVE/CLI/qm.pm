package PVE::CLI::qm;

# Lets a launcher preload qm as on a real node. Each command is handed to the node's stand-in.

use strict;
use warnings;

use Cwd qw(abs_path);

my $program = abs_path(__FILE__) =~ s{/share/perl5/PVE/CLI/qm[.]pm\z}{/sbin/qm}r;

sub run_cli_handler {
    local $ENV{DROVER_SANDBOX_PRELOADED} = 1;
    exec {$program} $program, @ARGV or die "cannot run $program: $!\n";
}

1;
