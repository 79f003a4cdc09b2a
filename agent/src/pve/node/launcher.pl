# Loads the node's own qm and pvesm once, then forks per command, which saves
# the second that each would spend loading Perl.
#
# stdin:  ID PROGRAM STDIN STDOUT STDERR ARG...   (all but ID in hex, behind an x)
# stdout: ready PROGRAM... | started ID PID | exited ID STATUS
#
# It ends when stdin does; commands still running go on without it.
use strict;
use warnings;

use Fcntl qw(LOCK_EX);
use IO::Handle;
use POSIX qw(WNOHANG);

$0 = 'drover-launcher';    ## no critic (RequireLocalizedPunctuationVars)

# That setting is for this process's own heap, not for QEMU's.
delete $ENV{GLIBC_TUNABLES};

# Held until every command it forked can be found by its output file, so that
# a restarted agent can wait for that moment.
open(my $guard, '>>', $ARGV[0]) or die "cannot open $ARGV[0]: $!\n";    ## no critic (RequireBriefOpen)
flock($guard, LOCK_EX) or die "cannot lock $ARGV[0]: $!\n";

# Whatever the modules print while loading must not pass for an answer.
open(my $agent, '>&', \*STDOUT) or die "cannot keep stdout: $!\n";    ## no critic (RequireBriefOpen)
open(STDOUT, '>&', \*STDERR) or die "cannot redirect stdout: $!\n";
$agent->autoflush(1);

# Freeing a hundred megabytes object by object would copy each page that a command
# shares with this process. Defined first, this runs after the modules' own END blocks.
END {
    STDOUT->flush();
    POSIX::_exit($?);
}

require PVE::CLI::qm;
my @programs = ('qm');
push @programs, 'pvesm' if eval { require PVE::CLI::pvesm };

# All hash keys share one table. If loading left it nearly full, each command would grow it
# for itself, and so copy every page that holds a key.
{ my %room = map { ("room $_" => undef) } 1 .. 10_000; }

# Plugs the holes that loading left in the heap, or a command would copy a page for each one it used.
# A lexical would be freed, and so copied, as the command exits.
our @PLUGS = map { "plug $_" } 1 .. 100_000;    ## no critic (ProhibitPackageVars)

pipe(my $woken, my $wake) or die "cannot make a pipe: $!\n";
$wake->blocking(0);
my %running;

sub reap {
    while ((my $pid = waitpid(-1, WNOHANG)) > 0) {
        my $id = delete $running{$pid};
        print {$agent} "exited $id $?\n" if defined $id;
    }
    return;
}

# Returns a command only in the child that is to run it.
sub serve {
    local $SIG{CHLD} = sub { syswrite($wake, 'x') };
    my $input = '';
    print {$agent} "ready @programs\n";
    while (1) {
        my $ready = '';
        vec($ready, fileno($_), 1) = 1 for (\*STDIN, $woken);
        # Perl defers signals, so one that lands just before the select is seen only after it.
        my $count = select($ready, undef, undef, %running ? 0.25 : undef);
        sysread($woken, my $ignored, 4096) if $count > 0 && vec($ready, fileno($woken), 1);
        reap();
        next if $count <= 0 || !vec($ready, fileno(STDIN), 1);
        my $read = sysread(STDIN, $input, 65_536, length $input) // next;
        POSIX::_exit(0) if $read == 0;
        while ($input =~ s/\A([^\n]*)\n//) {
            my ($id, @fields) = split / /, $1;
            my $pid = fork() // die "cannot fork: $!\n";
            return map { pack 'H*', substr $_, 1 } @fields if $pid == 0;
            $running{$pid} = $id;
            print {$agent} "started $id $pid\n";
        }
    }
    return;
}

my ($program, $in, $out, $err, @arguments) = serve();

open(STDERR, '>>', $err) or die "cannot open $err: $!\n";
open(STDOUT, '>>', $out) or die "cannot open $out: $!\n";
open(STDIN, '<', $in) or die "cannot open $in: $!\n";
STDERR->autoflush(1);
close $_ for ($guard, $agent, $woken, $wake);
POSIX::setsid();
srand();

## no critic (RequireLocalizedPunctuationVars)
$0 = "$program @arguments";
@ARGV = @arguments;
# An uncaught error exits with whichever of these is set.
($!, $?) = (0, 0);
"PVE::CLI::$program"->run_cli_handler();
