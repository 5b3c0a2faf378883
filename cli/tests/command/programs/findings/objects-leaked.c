/* Exits without destroying anything. */
#include "pair.h"

int main(int argc, char **argv)
{
    struct pair pair = open_pair();
    if (is_fixed(argc, argv))
        close_pair(&pair);
}
